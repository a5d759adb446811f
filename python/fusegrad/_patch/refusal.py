"""How the reading of a module's code stops."""


class Refusal(Exception):
    """Its message tells the user which step stopped the reading."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)
