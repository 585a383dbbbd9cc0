from manylora.cli import main

main()
