"""What several parts of voxloop share."""
