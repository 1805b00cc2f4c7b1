"""The root of the commands, and the kinds of argument that they share."""

from typing import Annotated

from cyclopts import App, Parameter

import divnorm

Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
Words = Annotated[list[str] | None, Parameter(negative=(), consume_multiple=True)]

app = App(name="divnorm", help=divnorm.__doc__, version=divnorm.__version__, result_action="return_value")
