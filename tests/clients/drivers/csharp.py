"""The Unity package, on Mono."""

from tests.clients.lines import LineDriver
from tests.clients.mono_build import suite_program


class Driver(LineDriver):
    def command(self):
        return suite_program("Driver")
