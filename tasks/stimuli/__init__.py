"""The faces and questions that the paradigms show."""
