"""One module for each group of commands. Heavy imports stay inside the functions."""

from typing import Annotated

from cyclopts import Parameter

Flag = Annotated[bool, Parameter(negative=())]  # an option that has no --no- form
