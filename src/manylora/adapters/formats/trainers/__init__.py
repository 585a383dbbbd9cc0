"""What trainers save differently from PEFT. `translate.py` is the way in."""
