"""The SASS check that tests/cuda/compile_kernels.py applies to Hopper kernels."""

import pytest

from support.wgmma_hazards import count_hazards


@pytest.mark.parametrize(("pending_group_count", "expected"), [(0, 0), (1, 1)])
def test_a_write_to_the_operand_of_a_pending_wgmma_is_detected(pending_group_count, expected):
    sass = f"""
        /*0000*/ HFMA2.BF16_V2 R6, R30, R31, R32 ;
        /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {pending_group_count:#x} ;
        /*0030*/ @P0 BRA 0x0 ;
    """
    assert count_hazards(sass) == expected
