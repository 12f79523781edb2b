"""The types that all parts share. Nothing here touches a file or the network."""
