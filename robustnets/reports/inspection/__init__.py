"""Describing any checkpoint, the difference between two, or the course of many."""
