"""Fetches every published checkpoint under test, so that no test has to wait for one."""

from .encoders import PUBLISHED
from .models import FLAN_T5, GPT2, GRANITE_MOE, SMOL_135M, SMOL_360M, Model

if __name__ == "__main__":
    encoders = (Model(name, *source) for name, source in PUBLISHED.items())
    for model in (SMOL_135M, SMOL_360M, GPT2, GRANITE_MOE, FLAN_T5, *encoders):
        model.folder()
