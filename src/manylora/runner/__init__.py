"""Carries out a step's plan on the device."""
