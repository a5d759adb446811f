"""PyTorch's keywords for the functions that mirror PyTorch's but name an argument otherwise."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def aliases(**own_names: str) -> Callable[[_Function], _Function]:
    """Each keyword is one of PyTorch's, and its value the function's own."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if not keywords:
                return function(*arguments)
            renamed = {own_names.get(name, name): value for name, value in keywords.items()}
            if len(renamed) < len(keywords):
                raise TypeError(f"{function.__name__}() got one argument twice: {list(keywords)}")
            return function(*arguments, **renamed)

        return cast(_Function, call)

    return decorate
