"""OmniVoice: a transformers backbone that fills in masked audio codes, given their text."""
