"""TorchScript's IR as text, in the spellings of 2017 to today."""
