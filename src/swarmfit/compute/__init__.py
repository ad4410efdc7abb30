"""Execution resources: threads, processes, ranks, devices, random generators and memory."""
