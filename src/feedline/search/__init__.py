"""The sweep: its experiment file, its search, its run folder and the engines that run it."""
