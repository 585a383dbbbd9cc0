"""Workloads, the load generator and its reports."""
