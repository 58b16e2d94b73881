"""The one logger. The command line and the flows each give it a handler."""

import logging

log = logging.getLogger("ckptflow")
