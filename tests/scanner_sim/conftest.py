import threading
import time

import pytest

from voxcore.wire import Receiver


class Service:
    """Keeps and acknowledges whatever it is sent."""

    def __init__(self):
        self.messages, self.deaf_after = [], None
        self.listening, self._stop = threading.Event(), threading.Event()
        self.listening.set()
        self._receiver = Receiver("tcp://127.0.0.1:0")
        self.address = self._receiver.address
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def _serve(self):
        with self._receiver as receiver:
            while not self._stop.is_set():
                delivery = self.listening.wait(0.02) and receiver.receive(0.02)
                if delivery and len(self.messages) != self.deaf_after:
                    if not self.messages or delivery.sequence != self._last:
                        self.messages.append(delivery.message)
                    self._last = delivery.sequence
                    receiver.acknowledge(delivery)

    def of(self, kind):
        return [message for message in self.messages if isinstance(message, kind)]

    def wait_for(self, kind):
        while not self.of(kind):
            time.sleep(0.01)
        return self.of(kind)[0]

    def close(self):
        self._stop.set()
        self._thread.join()


@pytest.fixture
def service():
    listener = Service()
    yield listener
    listener.close()
