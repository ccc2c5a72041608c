"""Volume sources, the live service, its dashboard and its feedback outlets."""
