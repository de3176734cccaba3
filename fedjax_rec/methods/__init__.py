"""The methods, one a file. Each line below registers one."""

from fedjax_rec.engine import Method
from fedjax_rec.methods.calibrated_sam import CalibratedSAM as CalibratedSAM
from fedjax_rec.methods.central_mf import CentralMF as CentralMF
from fedjax_rec.methods.closed_form import EASE as EASE
from fedjax_rec.methods.closed_form import Popularity as Popularity
from fedjax_rec.methods.fcf import FCF as FCF
from fedjax_rec.methods.fedalt import FedAlt as FedAlt
from fedjax_rec.methods.fedalt import FedSim as FedSim
from fedjax_rec.methods.fedapm import FedAPM as FedAPM
from fedjax_rec.methods.feddecomp import FedDecomp as FedDecomp
from fedjax_rec.methods.fedmf import FedMF as FedMF
from fedjax_rec.methods.fedncf import FedNCF as FedNCF
from fedjax_rec.methods.fedprox import FedProx as FedProx
from fedjax_rec.methods.fedrap import FedRAP as FedRAP
from fedjax_rec.methods.fedrecgel import FedRecGEL as FedRecGEL
from fedjax_rec.methods.gpfedrec import GPFedRec as GPFedRec
from fedjax_rec.methods.ials import IALS as IALS
from fedjax_rec.methods.local import Local as Local
from fedjax_rec.methods.pfedclr import PFedCLR as PFedCLR
from fedjax_rec.methods.pfedrec import PFedRec as PFedRec
from fedjax_rec.methods.scaffold import Scaffold as Scaffold

_CLASSES = [x for x in list(globals().values()) if isinstance(x, type) and issubclass(x, Method) and x is not Method]
METHODS: dict[str, type[Method]] = {m.name: m for m in sorted(_CLASSES, key=lambda m: (not m.federated, m.name))}

__all__ = ["METHODS", *(method.__name__ for method in _CLASSES)]
