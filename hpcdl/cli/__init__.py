"""The command line, with one file for each command. No other part of hpcdl prints to the user's terminal."""
