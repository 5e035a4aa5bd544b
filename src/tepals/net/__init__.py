"""libp2p and the DHT: identities, the directory of servers, and links that carry frames."""
