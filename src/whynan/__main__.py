from whynan.cli import main

main()
