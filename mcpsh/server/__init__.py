"""The server and the protocol's methods. Transports pass messages in through a `Dispatcher`."""
