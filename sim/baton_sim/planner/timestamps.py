"""Parses a trace's column of timestamps. Only their differences matter, and an ambiguous format is refused."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time
from typing import NamedTuple

_NUMBER = re.compile(r"[0-9]{1,19}([.,][0-9]+)?")
_MOMENT = re.compile(
    r"(?P<date>.+?)(?:,?\s+(?:at )?|[T_])(?P<hour>[0-9]{1,2})(?P<rest>:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?)"
    r"\s*(?P<half>[AP]M)?\s*(?:UTC|GMT)?(?P<zone>Z|[-+][0-9]{2}(?::?[0-9]{2})?)?",
    re.IGNORECASE,
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=[0-9])(st|nd|rd|th)\b", re.IGNORECASE)
_UNAMBIGUOUS_DATES = ["%Y %m %d", "%Y%m%d", "%Y %b %d"]
_UNAMBIGUOUS_DATES += [f"{order} {year}" for order in ("%d %b", "%d %B", "%b %d", "%B %d") for year in ("%Y", "%y")]
_AMBIGUOUS_DATES = ["%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"]
_UNIX_SECONDS = 10**9, 10**10  # from 2001 on. No trace lasts that long, so the size of a number tells its unit.
_EXAMPLE = "2023-11-16 18:15:46.68"


class TimestampCell(NamedTuple):
    line: int
    text: str

    def error(self, reason: str) -> ValueError:
        return ValueError(f"line {self.line}: {self.text!r:.50} {reason}")


def as_seconds(cells: list[TimestampCell], unit: float | None) -> list[float]:
    """Return seconds from an arbitrary origin. `unit` is that of plain numbers, in seconds, if the header tells it."""
    if cells and _NUMBER.fullmatch(cells[0].text):
        return _of_numbers(cells, unit)
    parts = [_split(cell) for cell in cells]
    dates = {date: cell for cell, (date, _) in zip(reversed(cells), reversed(parts), strict=True)}
    midnights = _midnights(dates)
    for cell, (_, clock) in zip(cells, parts, strict=True):
        if (clock.tzinfo is None) != (parts[0][1].tzinfo is None):
            raise cell.error(f"and line {cells[0].line} differ in whether they name a time zone")
    moments = [datetime.combine(midnights[date], clock, clock.tzinfo or UTC) for date, clock in parts]
    return [(each - moments[0]).total_seconds() for each in moments]


def _of_numbers(cells: list[TimestampCell], unit: float | None) -> list[float]:
    for cell in cells:
        if not _NUMBER.fullmatch(cell.text):
            raise cell.error(f"is not a plain number, as the time on line {cells[0].line} is")
        if unit != 1 and re.fullmatch(r"[1-9][0-9]{0,2}[.,][0-9]{3}", cell.text):
            raise cell.error("may have decimals or thousands. Write times in plain digits")
    numbers = [float(cell.text.replace(",", ".")) for cell in cells]
    least, most = min(numbers), max(numbers)
    for scale in (1.0, 1e-3, 1e-6, 1e-9):
        if _UNIX_SECONDS[0] <= least * scale and most * scale < _UNIX_SECONDS[1]:
            unit = scale
    if not unit:
        raise cells[0].error(f"has no unit. Write times such as {_EXAMPLE}, or name a column of seconds `seconds`")
    return [(each - least) * unit for each in numbers]


def _split(cell: TimestampCell) -> tuple[str, time]:
    with suppress(ValueError):
        if found := _MOMENT.fullmatch(cell.text):
            hour, zone = int(found["hour"]), (found["zone"] or "").upper()
            if found["half"] and hour <= 12:
                hour = hour % 12 + 12 * (found["half"].upper() == "PM")
            return found["date"], time.fromisoformat(f"{hour:02}{found['rest']}{zone}")
        if "T" in cell.text:  # ISO's compact form
            moment = datetime.fromisoformat(cell.text)
            return moment.date().isoformat(), moment.timetz()
    raise cell.error(f"is not a time such as {_EXAMPLE}")


def _midnights(dates: dict[str, TimestampCell]) -> dict[str, datetime]:
    """Parse each date, given with its first cell. All-numeric dates must have day and month in the same order."""
    clear, unclear = {}, {}
    for date, cell in sorted(dates.items(), key=lambda entry: entry[1]):
        if readings := _readings(date, _UNAMBIGUOUS_DATES):
            clear[date] = next(iter(readings.values()))
        elif readings := _readings(date, _AMBIGUOUS_DATES):
            unclear[date] = readings
        else:
            raise cell.error(f"is not a time such as {_EXAMPLE}")
    orders = _AMBIGUOUS_DATES
    for date, readings in unclear.items():
        if not (orders := [order for order in orders if order in readings]):
            raise dates[date].error("has its day and month in another order than the lines before")
    chosen, *others = [clear | {date: readings[order] for date, readings in unclear.items()} for order in orders]
    for other in others:
        if len({other[date] - chosen[date] for date in chosen}) > 1:
            date = next(date for date in unclear if other[date] != chosen[date])
            both = f"{chosen[date]:%Y-%m-%d} or {other[date]:%Y-%m-%d}"
            raise dates[date].error(f"is not a time that reads in only one way: {both}. Write the year first, in full")
    return chosen


def _readings(date: str, orders: list[str]) -> dict[str, datetime]:
    words, readings = " ".join(re.findall(r"[^\W_]+", _WEEKDAY.sub("", date))), {}
    for order in orders:
        with suppress(ValueError):
            readings[order] = datetime.strptime(words, order)
    return readings
