"""Each module here describes one runtime by a `PEER`, whose `prepare` and `load` are documented in `peer.Peer`."""
