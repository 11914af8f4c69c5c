"""Agents' registrations, departures and drains."""
