"""The C library, under AddressSanitizer and UBSan. The search for leaks takes seconds, so test_c.py does that."""

from tests.clients.c_build import C, program
from tests.clients.lines import LineDriver


class Driver(LineDriver):
    def command(self):
        return ["env", "ASAN_OPTIONS=detect_leaks=0", program(C / "test" / "driver.c")]
