"""A real model with no key and no GPU: llama.cpp, inside this process."""

from retinue.models.local.model import LocalModel as LocalModel
