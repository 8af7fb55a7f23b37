"""The errors that a user can act on. Each message gives the cause, then the remedy."""


class PhysFTMError(Exception):
    """Base of the errors that the command line prints as one line."""


class InputError(PhysFTMError, ValueError):
    """A file, option or model cannot be used as given."""


class NumericalError(PhysFTMError, ArithmeticError):
    """A solve, a training run or a simulation gave values that are not finite."""
