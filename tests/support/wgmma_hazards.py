"""Finds writes to registers that an asynchronous `wgmma` may still be reading, in Hopper SASS."""

import re

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([\w.]+) ?([^;]*);")
REGISTER = re.compile(r"R(\d+)")
OPERAND_REGISTER_COUNT = 4


def count_hazards(sass):
    """Counts the hazardous instructions. Scans `sass` in order, and repeats each loop once."""
    instructions = [
        (int(address, 16), opcode, operands.split(", "))
        for address, opcode, operands in INSTRUCTION.findall(sass)
    ]
    assert instructions, "the listing has no instructions"
    index_by_address = {address: index for index, (address, _, _) in enumerate(instructions)}
    pending_groups = [set()]  # the operand registers of each wgmma group; the last one is open
    repeated_branches = set()
    hazards = set()
    index = 0
    while index < len(instructions):
        address, opcode, operands = instructions[index]
        index += 1
        if "GMMA" in opcode:
            pending_groups[-1] |= get_registers(operands[1], OPERAND_REGISTER_COUNT)
            if operands[-1].startswith("gsb"):
                pending_groups.append(set())
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            remaining_count = int(operands[1], 16)
            pending_groups = pending_groups[-1 - remaining_count :]
        elif opcode.startswith("BRA"):
            target = int(operands[-1], 16)
            if target < address and address not in repeated_branches:
                repeated_branches.add(address)
                index = index_by_address[target]
        else:
            written = get_registers(operands[0], count_written_registers(opcode))
            if any(written & group for group in pending_groups):
                hazards.add(address)
    return len(hazards)


def get_registers(operand, count):
    match = REGISTER.fullmatch(operand.strip())
    return set(range(int(match[1]), int(match[1]) + count)) if match else set()


def count_written_registers(opcode):
    suffixes = opcode.split(".")
    if "128" in suffixes or (suffixes[0] == "LDSM" and "4" in suffixes):
        return 4
    if {"64", "WIDE"} & set(suffixes) or (suffixes[0] == "LDSM" and "2" in suffixes):
        return 2
    return 1
