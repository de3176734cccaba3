"""A user's text, made safe to show."""

import re


def escaped(text: str) -> str:
    """With each control character but a tab or a line break as an escape, such as `\\x1b`."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
