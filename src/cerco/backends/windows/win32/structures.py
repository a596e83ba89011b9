"""Structures, under the headers' names. Every type has one width on all 64-bit systems."""

import ctypes
from ctypes import c_int64 as LARGE_INTEGER
from ctypes import c_size_t as SIZE_T
from ctypes import c_uint8 as BYTE
from ctypes import c_uint16 as WORD
from ctypes import c_uint32 as DWORD
from ctypes import c_uint64 as UINT64
from ctypes import c_void_p as POINTER
from ctypes import c_wchar_p as STRING
from typing import Any


def _structure(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


GUID = _structure("GUID", Data1=DWORD, Data2=WORD, Data3=WORD, Data4=BYTE * 8)
SECURITY_ATTRIBUTES = _structure(
    "SECURITY_ATTRIBUTES", nLength=DWORD, lpSecurityDescriptor=POINTER, bInheritHandle=DWORD
)
UNICODE_STRING = _structure("UNICODE_STRING", Length=WORD, MaximumLength=WORD, Buffer=STRING)
OBJECT_ATTRIBUTES = _structure(
    "OBJECT_ATTRIBUTES",
    Length=DWORD,
    RootDirectory=POINTER,
    ObjectName=POINTER,
    Attributes=DWORD,
    SecurityDescriptor=POINTER,
    SecurityQualityOfService=POINTER,
)
SID_AND_ATTRIBUTES = _structure("SID_AND_ATTRIBUTES", Sid=POINTER, Attributes=DWORD)
TOKEN_GROUPS = _structure("TOKEN_GROUPS", GroupCount=DWORD, Groups=SID_AND_ATTRIBUTES * 1)
TOKEN_DEFAULT_DACL = _structure("TOKEN_DEFAULT_DACL", DefaultDacl=POINTER)
SECURITY_CAPABILITIES = _structure(
    "SECURITY_CAPABILITIES",
    AppContainerSid=POINTER,
    Capabilities=POINTER,
    CapabilityCount=DWORD,
    Reserved=DWORD,
)
STARTUPINFOW = _structure(
    "STARTUPINFOW",
    cb=DWORD,
    lpReserved=STRING,
    lpDesktop=STRING,
    lpTitle=STRING,
    dwX=DWORD,
    dwY=DWORD,
    dwXSize=DWORD,
    dwYSize=DWORD,
    dwXCountChars=DWORD,
    dwYCountChars=DWORD,
    dwFillAttribute=DWORD,
    dwFlags=DWORD,
    wShowWindow=WORD,
    cbReserved2=WORD,
    lpReserved2=POINTER,
    hStdInput=POINTER,
    hStdOutput=POINTER,
    hStdError=POINTER,
)
STARTUPINFOEXW = _structure("STARTUPINFOEXW", StartupInfo=STARTUPINFOW, lpAttributeList=POINTER)
PROCESS_INFORMATION = _structure(
    "PROCESS_INFORMATION", hProcess=POINTER, hThread=POINTER, dwProcessId=DWORD, dwThreadId=DWORD
)
PROCESS_MEMORY_COUNTERS = _structure(
    "PROCESS_MEMORY_COUNTERS",
    cb=DWORD,
    PageFaultCount=DWORD,
    PeakWorkingSetSize=SIZE_T,
    WorkingSetSize=SIZE_T,
    QuotaPeakPagedPoolUsage=SIZE_T,
    QuotaPagedPoolUsage=SIZE_T,
    QuotaPeakNonPagedPoolUsage=SIZE_T,
    QuotaNonPagedPoolUsage=SIZE_T,
    PagefileUsage=SIZE_T,
    PeakPagefileUsage=SIZE_T,
)

JOBOBJECT_BASIC_LIMIT_INFORMATION = _structure(
    "JOBOBJECT_BASIC_LIMIT_INFORMATION",
    PerProcessUserTimeLimit=LARGE_INTEGER,
    PerJobUserTimeLimit=LARGE_INTEGER,
    LimitFlags=DWORD,
    MinimumWorkingSetSize=SIZE_T,
    MaximumWorkingSetSize=SIZE_T,
    ActiveProcessLimit=DWORD,
    Affinity=SIZE_T,
    PriorityClass=DWORD,
    SchedulingClass=DWORD,
)
JOBOBJECT_EXTENDED_LIMIT_INFORMATION = _structure(
    "JOBOBJECT_EXTENDED_LIMIT_INFORMATION",
    BasicLimitInformation=JOBOBJECT_BASIC_LIMIT_INFORMATION,
    IoInfo=UINT64 * 6,
    ProcessMemoryLimit=SIZE_T,
    JobMemoryLimit=SIZE_T,
    PeakProcessMemoryUsed=SIZE_T,
    PeakJobMemoryUsed=SIZE_T,
)
JOBOBJECT_BASIC_ACCOUNTING_INFORMATION = _structure(
    "JOBOBJECT_BASIC_ACCOUNTING_INFORMATION",
    TotalUserTime=LARGE_INTEGER,
    TotalKernelTime=LARGE_INTEGER,
    ThisPeriodTotalUserTime=LARGE_INTEGER,
    ThisPeriodTotalKernelTime=LARGE_INTEGER,
    TotalPageFaultCount=DWORD,
    TotalProcesses=DWORD,
    ActiveProcesses=DWORD,
    TotalTerminatedProcesses=DWORD,
)
JOBOBJECT_BASIC_PROCESS_ID_LIST = _structure(
    "JOBOBJECT_BASIC_PROCESS_ID_LIST",
    NumberOfAssignedProcesses=DWORD,
    NumberOfProcessIdsInList=DWORD,
    ProcessIdList=SIZE_T * 1,
)
JOBOBJECT_BASIC_UI_RESTRICTIONS = _structure(
    "JOBOBJECT_BASIC_UI_RESTRICTIONS", UIRestrictionsClass=DWORD
)
JOBOBJECT_CPU_RATE_CONTROL_INFORMATION = _structure(
    "JOBOBJECT_CPU_RATE_CONTROL_INFORMATION", ControlFlags=DWORD, CpuRate=DWORD
)
JOBOBJECT_ASSOCIATE_COMPLETION_PORT = _structure(
    "JOBOBJECT_ASSOCIATE_COMPLETION_PORT", CompletionKey=POINTER, CompletionPort=POINTER
)

DATA_BLOB = _structure("DATA_BLOB", cbData=DWORD, pbData=POINTER)
USER_INFO_1 = _structure(
    "USER_INFO_1",
    usri1_name=STRING,
    usri1_password=STRING,
    usri1_password_age=DWORD,
    usri1_priv=DWORD,
    usri1_home_dir=STRING,
    usri1_comment=STRING,
    usri1_flags=DWORD,
    usri1_script_path=STRING,
)
USER_INFO_1003 = _structure("USER_INFO_1003", usri1003_password=STRING)
LOCALGROUP_MEMBERS_INFO_0 = _structure("LOCALGROUP_MEMBERS_INFO_0", lgrmi0_sid=POINTER)

# A union is written as one of its widest members. Both kinds of value keep a small number in
# place of the pointer.
FWP_VALUE0 = _structure("FWP_VALUE0", type=DWORD, uint64=UINT64)
FWP_CONDITION_VALUE0 = _structure("FWP_CONDITION_VALUE0", type=DWORD, uint64=UINT64)
FWP_RANGE0 = _structure("FWP_RANGE0", valueLow=FWP_VALUE0, valueHigh=FWP_VALUE0)
FWP_BYTE_BLOB = _structure("FWP_BYTE_BLOB", size=DWORD, data=POINTER)
FWPM_DISPLAY_DATA0 = _structure("FWPM_DISPLAY_DATA0", name=STRING, description=STRING)
FWPM_ACTION0 = _structure("FWPM_ACTION0", type=DWORD, filterType=GUID)
FWPM_FILTER_CONDITION0 = _structure(
    "FWPM_FILTER_CONDITION0", fieldKey=GUID, matchType=DWORD, conditionValue=FWP_CONDITION_VALUE0
)
FWPM_SUBLAYER0 = _structure(
    "FWPM_SUBLAYER0",
    subLayerKey=GUID,
    displayData=FWPM_DISPLAY_DATA0,
    flags=WORD,  # 32 bits in newer headers, with what is padding here
    providerKey=POINTER,
    providerData=FWP_BYTE_BLOB,
    weight=WORD,
)
FWPM_FILTER0 = _structure(
    "FWPM_FILTER0",
    filterKey=GUID,
    displayData=FWPM_DISPLAY_DATA0,
    flags=DWORD,
    providerKey=POINTER,
    providerData=FWP_BYTE_BLOB,
    layerKey=GUID,
    subLayerKey=GUID,
    weight=FWP_VALUE0,
    numFilterConditions=DWORD,
    filterCondition=POINTER,
    action=FWPM_ACTION0,
    providerContextKey=UINT64 * 2,  # a GUID, aligned by the 64-bit number that shares its union
    reserved=POINTER,
    filterId=UINT64,
    effectiveWeight=FWP_VALUE0,
)
