"""The operating system: files, locks, sockets, threads, child processes and HTTP."""
