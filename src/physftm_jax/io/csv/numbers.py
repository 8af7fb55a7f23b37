"""Converting a table's cells to numbers, with NaN for missing values."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from physftm_jax.caching import cached_property
from physftm_jax.io.csv.raw_table import MISSING_PATTERN, RawTable
from physftm_jax.io.options import ReadOptions

_DECLARED_MARKER_PATTERN = (
    r"(?im)^[#%\s\"_]*(?:missing|fill|no.?data)[ _]?(?:values?|data|flag|code)?[\s\":=,;]+"
    r"(-\d+(?:\.\d+)?(?:e\+?\d+)?|9+(?:\.\d+)?|[\d.]+e\+?\d+)[\s\",;]*$"
)
_NUMBER_PATTERN = r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)"
_DECIMAL_POINT_PATTERN = r"[-+]?(\d+|\d{1,3}(,\d{3})+)?(\.\d*)?([eE][-+]?\d+)?"
_DECIMAL_COMMA_PATTERN = r"[-+]?(\d+|\d{1,3}(\.\d{3})+)?(,\d*)?([eE][-+]?\d+)?"
_AMBIGUOUS_PATTERN = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_ANGLE_PATTERN = (
    r"(?i)^(?P<before>[nsew]?)\s*(?P<sign>-?)(?P<degrees>[\d.]+)(?:\s*(?:[°º:]|deg(?:rees?)?)|\b)\s*"
    r"(?:(?P<minutes>[\d.]+)(?:\s*['′:]|\b)\s*(?:(?P<seconds>[\d.]+)\s*(?:\"|″|'')?\s*)?)?"
    r"(?:(?P<after>[nsew])(?:orth|outh|ast|est)?)?$"
)
_ASCII_FORMS = str.maketrans("−–－＋．，０１２３４５６７８９", "---+.,0123456789")
_SAMPLE_CELL_COUNT = 20_000
_MAX_MISSING_TEXT_LENGTH = 8


def _is_text(column: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(column) and pd.api.types.is_string_dtype(
        column.dropna()
    )


@dataclass(frozen=True, eq=False)
class NumberParser:
    table: RawTable
    read_options: ReadOptions

    @cached_property
    def _preamble_markers(self) -> list[str]:
        return re.findall(_DECLARED_MARKER_PATTERN, self.table.preamble)

    def get_markers(self, name: str) -> list[str]:
        """Return the markers of missing values that the options, file and format declare."""
        markers = self.read_options.get_missing_markers(name)
        format_markers = [
            marker
            for marker in self.table.missing_markers.get(name, ())
            if marker.isalpha() or "none" not in markers
        ]
        return [*markers, *self._preamble_markers, *format_markers]

    def drop_missing(self, column: pd.Series, markers: list[str] | None = None) -> pd.Series:
        """Return the cells that hold a value. `markers` are by default those of the column."""
        column = column.dropna()
        if column.dtype.kind != "O":
            return column
        missing_cells = [
            cell
            for cell in {cell for cell in column.tolist() if isinstance(cell, str)}
            if len(cell) <= _MAX_MISSING_TEXT_LENGTH and MISSING_PATTERN.fullmatch(cell)
        ]
        markers = self.get_markers(str(column.name)) if markers is None else markers
        return column[~column.isin([*missing_cells, *markers])]

    def parse_numbers(
        self, column: pd.Series, is_angle: bool = False, markers: list[str] | None = None
    ) -> pd.Series | None:
        """Return float64 values, or None if most cells are text. Raise if only a few are."""
        markers = self.get_markers(str(column.name)) if markers is None else markers
        if column.dtype.kind in "Mmc":
            return None
        if (values := self._cast_to_float(column)) is None:
            cells = self.drop_missing(column, markers)
            if (values := self._cast_to_float(cells)) is None:
                values = self._parse_text(cells.astype(str), is_angle)
            if (is_unparsed := values.isna()).mean() > 0.5 and not is_angle:
                return None
            if is_unparsed.any():
                row = is_unparsed.idxmax()
                raise self.table.make_error(
                    row,
                    f"{column.name} is {cells[row]!r}, which is no number; correct it, or give it "
                    "as --missing if it marks a gap.",
                )
            values = values.reindex(column.index)
        return mask_markers(values, markers, np.float32 if column.dtype == "float32" else float)

    def _cast_to_float(self, cells: pd.Series) -> pd.Series | None:
        """Return the values if all cells are plain numbers."""
        if self._has_decimal_commas and _is_text(cells):
            return None
        try:
            return cells.astype(float)
        except (ValueError, TypeError):
            return None

    @cached_property
    def _has_decimal_commas(self) -> bool | None:
        """Whether the table has decimal commas, or None if its first rows leave that open."""
        if self.read_options.decimal:
            return self.read_options.decimal == "comma"
        cells = self.table.cells.head(_SAMPLE_CELL_COUNT // self.table.cells.shape[1] + 1)
        sample = pd.Series(cells.to_numpy(object).ravel(), dtype=object).astype(str)
        point_count, comma_count = map(np.sum, _classify_decimal_marks(_strip_marks(sample)))
        if point_count or comma_count:
            return bool(comma_count > point_count)
        return True if self.table.delimiter == ";" and sample.str.contains(",").any() else None

    def _parse_text(self, cells: pd.Series, is_angle: bool) -> pd.Series:
        """Return the values of cells with decimal commas, thousands separators or angles."""
        cells = _strip_marks(cells)
        has_point, has_comma = _classify_decimal_marks(cells)
        is_ambiguous = cells.str.fullmatch(_AMBIGUOUS_PATTERN)
        decimal_comma = self._has_decimal_commas
        if not self.read_options.decimal and is_ambiguous.any():
            if has_point.any() != has_comma.any():
                decimal_comma = bool(has_comma.any())
            elif (
                has_point.any()
                or (decimal_comma is None and cells[is_ambiguous].str.contains(",").any())
                or (decimal_comma and not cells.str.contains(",").any())
            ):
                row = is_ambiguous.idxmax()
                raise self.table.make_error(
                    row,
                    f"{cells.name} is {cells[row]!r}, which may have a decimal mark or one for "
                    "thousands; give --decimal=point or --decimal=comma.",
                )
        is_comma_form = has_comma | (is_ambiguous & bool(decimal_comma))
        cells = cells.mask(
            cells.str.fullmatch(_DECIMAL_POINT_PATTERN), cells.str.replace(",", "")
        ).mask(is_comma_form, cells.str.replace(".", "").str.replace(",", "."))
        is_number = cells.str.fullmatch(_NUMBER_PATTERN)
        values = cells.where(is_number).astype(float)
        if is_angle and not is_number.all():
            return values.fillna(_parse_angles(cells[~is_number]))
        return values


def mask_markers(values: pd.Series, markers: list[str], dtype: type = float) -> pd.Series:
    """Return `values` with NaN for infinities and for the `markers`, rounded to `dtype`."""
    numbers = [float(marker) for marker in markers if re.fullmatch(_NUMBER_PATTERN, marker)]
    array = values.to_numpy()
    is_missing = np.isin(array, np.array(numbers, dtype)) | np.isinf(array)
    return values.mask(is_missing) if is_missing.any() else values


def _strip_marks(cells: pd.Series) -> pd.Series:
    """Remove a spreadsheet's text prefixes and spaces between thousands, and convert to ASCII."""
    cells = cells.str.replace(r"^(?:'|=\")|\"$|(?<=\d)[\s'’](?=\d{3}(?!\d))", "", regex=True)
    return cells.str.translate(_ASCII_FORMS)


def _classify_decimal_marks(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return masks of the cells that only a decimal point explains, and only a decimal comma."""
    fits_point = cells.str.fullmatch(_DECIMAL_POINT_PATTERN)
    fits_comma = cells.str.fullmatch(_DECIMAL_COMMA_PATTERN)
    # No number groups its thousands after a leading zero.
    return (
        fits_point & (~fits_comma | cells.str.match(r"[-+]?0\.")),
        fits_comma & (~fits_point | cells.str.match(r"[-+]?0,")),
    )


def _parse_angles(cells: pd.Series) -> pd.Series:
    """Return the degrees of cells such as `54.2°N` and `3°15'W`."""
    cells = cells.str.replace(",", ".").str.replace(r"(?<=\d)(?=[A-Za-z])", " ", regex=True)
    parts = cells.str.extract(_ANGLE_PATTERN)
    degrees, minutes, seconds = (
        pd.to_numeric(parts[name], errors="coerce") for name in ("degrees", "minutes", "seconds")
    )
    signs = parts.before + parts.sign + parts.after.fillna("")
    magnitudes = degrees + minutes.fillna(0) / 60 + seconds.fillna(0) / 3600
    return magnitudes.mask(signs.str.contains("(?i)[-sw]", na=False), -magnitudes)
