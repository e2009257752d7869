from tokenstream.cli import main

main()
