"""Trainers and engines: plain classes that know nothing of Ray."""
