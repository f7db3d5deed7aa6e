"""TVM Relay, as its printers have written it since 2018."""
