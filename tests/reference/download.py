"""Fetches every published checkpoint under test, so that no test has to wait for one."""

from .encoders import PUBLISHED
from .models import GPT2, SMOL_135M, SMOL_360M, Model

if __name__ == "__main__":
    for model in (SMOL_135M, SMOL_360M, GPT2, *(Model(name, *source) for name, source in PUBLISHED.items())):
        model.folder()
