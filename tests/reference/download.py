"""Fetches every published checkpoint under test, so that no test has to wait for one."""

from . import encoders, pictures, retrieval
from .models import FLAN_T5, GPT2, GRANITE_MOE, SMOL_135M, SMOL_360M, Model

if __name__ == "__main__":
    sources = {**encoders.PUBLISHED, **retrieval.PUBLISHED, "smolvlm": pictures.SMOLVLM}
    others = (Model(name, *source) for name, source in sources.items())
    for model in (SMOL_135M, SMOL_360M, GPT2, GRANITE_MOE, FLAN_T5, *others):
        model.folder()
