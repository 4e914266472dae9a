"""Runs each client in a thread of its own, and passes on the first failure."""

import contextlib
import random
import threading
import time

from harness import wait_until

USUAL_ACT = 0.03    # seconds


class Load:
    def __init__(self):
        self.clients = []
        self._threads, self._turns, self._failures = [], {}, []
        self._stop = threading.Event()

    def add(self, client):
        self.clients.append(client)
        self._turns[client] = threading.Lock()
        self._threads.append(threading.Thread(target=self._drive, args=[client], daemon=True))
        self._threads[-1].start()

    def of(self, tenant):
        return [client for client in self.clients if client.tenant == tenant]

    def raise_failure(self):
        if self._failures:
            raise self._failures[0]

    def wait_for_writes(self, *tenants):
        """Until each of their clients has had another write acknowledged."""
        before = {client: client.successes for tenant in tenants for client in self.of(tenant)}
        wait_until(lambda: self._failures or all(c.successes > n for c, n in before.items()),
                   f"every client of {', '.join(tenants)} to write")
        self.raise_failure()

    @contextlib.contextmanager
    def paused(self, client):
        with self._turns[client]:
            yield

    def stop(self):
        self._stop.set()

    def join(self):
        for thread in self._threads:
            thread.join()

    def _drive(self, client):
        """On a busy machine the rests grow, so that the clients leave the moves some of it."""
        rests, rest = random.Random(len(self.clients)), client.rest
        try:
            while not self._stop.wait(rests.uniform(0.1, 1.9) * rest):
                with self._turns[client]:
                    start = time.monotonic()
                    client.act()
                rest = client.rest * min(1 + (time.monotonic() - start) / USUAL_ACT, 8)
        except Exception as failure:
            self._failures.append(failure)
        finally:
            client.close()
