"""The former name of ForkSafeLock, until its last users have moved."""

from opcarve.runtime.locks import ForkSafeLock

Turns = ForkSafeLock
