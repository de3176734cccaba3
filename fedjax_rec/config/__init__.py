"""Layers of settings, merged and checked."""

from .config import Config, Start, as_toml, selection
from .guarantee import privacy_of, set_by_everyone
from .keys import AUDIT_KEYS, INCIDENTAL, KEYS, OF_FEDERATION
from .objects import imported
from .resolver import (
    ConfigSource,
    NotApplicable,
    as_layer,
    as_probes,
    data_part,
    find_method,
    full_name,
    merged,
    resolve,
    resolve_data,
    seed_list,
    value_of,
)
from .stored import CONFIG, inherited, same_preset, unedited
