"""Gives a class its public name, such as `routed_experts.Sample`, without hiding where it is defined."""

from typing import Any


class _PublicModuleName(str):
    """A class's `__module__` that is written as the public module, and looked up as the defining one.

    Python uses `__module__` for two things. Pickles and tracebacks write it out, and there we need the public name, so
    that stored data outlives any move of a private file. `inspect.getsource` and `typing.get_type_hints` use it as a
    key of `sys.modules`, and there we need the module that holds the source. A plain string can only do one of these.
    """

    defined_in: str

    def __hash__(self) -> int:
        return hash(self.defined_in)

    def __eq__(self, other: object) -> bool:
        return other in (self.defined_in, str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def publish(public_module: str, *classes: type) -> None:
    """Makes pickles and tracebacks name these classes as members of `public_module`, which must export them."""
    for cls in classes:
        name = _PublicModuleName(public_module)
        name.defined_in = cls.__module__
        first_line = vars(cls).get("__firstlineno__")
        cls.__module__ = name
        if first_line is not None:  # from Python 3.13, `inspect` needs this, and setting `__module__` deletes it
            cls.__firstlineno__ = first_line  # type: ignore[attr-defined]
