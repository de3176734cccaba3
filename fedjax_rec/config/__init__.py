"""Layers of settings, merged and checked."""

from fedjax_rec.config.config import Config, as_toml, selection
from fedjax_rec.config.guarantee import privacy_of
from fedjax_rec.config.keys import KEYS, OF_FEDERATION
from fedjax_rec.config.objects import imported
from fedjax_rec.config.resolver import (
    ConfigSource,
    Layer,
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
from fedjax_rec.config.stored import CONFIG, inherited, same_preset, unedited
