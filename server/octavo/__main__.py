from octavo.cli.commands import main

main(prog_name="octavo")
