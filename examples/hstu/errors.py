"""The one exception that reaches the user as a message rather than a traceback."""


class InputError(Exception):
    """A file or a setting that the user has to change. The message says which, and how."""
