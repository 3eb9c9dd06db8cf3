"""Whisper on the decoder: its sound, its rules and its transcripts."""
