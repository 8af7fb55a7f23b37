"""A `cached_property` that lets the threads of several devices work at once."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's holds one lock for all instances while it computes; 3.12's holds none."""

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
