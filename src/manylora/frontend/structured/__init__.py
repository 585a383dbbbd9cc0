"""Structured answers: grammars, tool calls and reasoning."""
