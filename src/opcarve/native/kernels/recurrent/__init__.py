"""Recurrent networks. `layer` holds the drivers for one layer of an LSTM, a GRU or a plain RNN."""
