"""Masked multi-codebook text to speech, compatible with OmniVoice."""
