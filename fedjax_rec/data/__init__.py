"""From a file, a DataFrame or the generator to a split data set."""

from .dataset import CANDIDATES, NOTHING_HELD_OUT, Dataset, ItemLists, declared_range, reads_of
from .features.attaching import FEATURE_KEYS, feature_source, follows_from_keys, with_features
from .hashing import hash_ids, mix, uniform
from .holding_out import TEST, TRAIN, VALIDATION
from .keys import DATA_KEYS, OF_ALL_DATA, OF_FEATURES, OF_FILES, OF_SYNTHETIC, OF_TABLES
from .notes import CHECK, READ, notes_from_text
from .ordering import check_ordered, timelines, with_validation
from .readers.text import File, Text, reading
from .silos import check_silo_count, check_silo_keys, has_silos, silo_table, with_dealt_silos
from .sources.opening import DATAFRAME, MATRIX, SYNTHETIC, open_source
