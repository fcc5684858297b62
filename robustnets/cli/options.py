"""Parsing the options that are not settings."""

import argparse
from typing import NoReturn

from robustnets.errors import InputError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")
